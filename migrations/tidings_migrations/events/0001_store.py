"""The unified store."""

from tidings.database.migrations import downgrade_library, run_sql, upgrade_library

revision = "0001"
down_revision = None


def upgrade() -> None:
    upgrade_library(to=3)
    run_sql("""
        create table catalog (
            source text not null,
            hash text not null,
            body bytea not null,
            first_seen_at timestamptz not null default clock_timestamp(),
            primary key (source, hash)
        );

        -- One row per owner. Its lock hands out positions in commit order.
        create table stream (
            key uuid primary key,
            head bigint not null default 0,
            head_tag bigint not null default 0,
            -- The last position that retention has removed.
            floor bigint not null default 0,
            floor_tag bigint not null default 0,
            -- All up to this position is read, and so many events above it are read or deleted.
            read_through bigint not null default 0,
            read_above bigint not null default 0,
            -- The owner has a webhook endpoint or a mail address.
            has_channels boolean not null default false
        ) with (fillfactor = 50);

        create table event (
            id uuid primary key,
            stream uuid not null,
            -- The two dedupe keys, each within a tenant and source, and what they vouch for.
            command_key uuid not null unique,
            fact_key uuid not null unique,
            content_key uuid not null,
            -- Null for an internal event, and for a scheduled one until it is visible.
            position bigint,
            tag bigint,
            emitted_at timestamptz not null,
            stored_at timestamptz not null default now(),
            visible_at timestamptz not null,
            mail_cap smallint,
            read boolean not null default false,
            name text not null,
            event_type text not null,
            audience text not null,
            tenant_id text not null,
            owner_id text not null,
            command_id text not null,
            source_type text not null,
            source_id text not null,
            -- JSON, as the revision may be a number or a string.
            source_revision text not null,
            resource_type text,
            resource_id text,
            traceparent text,
            -- JSON as text, which keeps its order and may hold an escaped NUL. Null once deleted.
            payload text
        );
        create unique index event_position on event (stream, position) where position is not null;
        create index event_shown on event (visible_at) where position is not null;
        create index event_scheduled on event (visible_at, id)
            where position is null and audience <> 'internal';
        -- For traces. The library's command ids end in the fact key, and need no index.
        create index event_resource on event (resource_id, resource_type, stored_at)
            where resource_id is not null;
        create index event_command on event (command_id)
            where right(command_id, 32) <> replace(fact_key::text, '-', '');
        create index event_internal on event (visible_at)
            where position is null and audience = 'internal';

        -- Batches travel as arrays of these, at less than half the cost of an array per column.
        create type place as (key uuid, number bigint, tag bigint);
        create type new_event as (
            head integer, behind integer, tag bigint, visible_at timestamptz, id uuid, stream uuid,
            command_key uuid, fact_key uuid, content_key uuid, emitted_at timestamptz, name text,
            event_type text, audience text, tenant_id text, owner_id text, command_id text,
            source_type text, source_id text, source_revision text, resource_type text,
            resource_id text, payload text, mail_cap smallint, traceparent text
        );

        -- For traces: an event whose fact was already stored under another id.
        create table duplicate (
            id uuid primary key,
            stored_as uuid not null,
            seen_at timestamptz not null default now()
        );
        create index duplicate_age on duplicate (seen_at);

        create table subscription (
            service text not null,
            subscriber text not null,
            pattern text not null,
            active boolean not null default true,
            -- When the newest catalog that has it was first seen. An older one cannot end it.
            declared_at timestamptz not null,
            primary key (service, subscriber, pattern)
        );

        -- Judged events whose predecessor is not stored yet. Their senders still hold them.
        create table waiting_event (
            id uuid primary key,
            stream uuid not null,
            after uuid not null,
            kept_at timestamptz not null default now(),
            candidate bytea not null
        );
        create index waiting_event_after on waiting_event (after);

        -- What was rejected or blocked: where it came from and why, but none of its values.
        create table refusal (
            id bigint generated always as identity primary key,
            fingerprint uuid not null unique,
            event_id uuid,
            source text,
            name text,
            verdict text not null,
            reason text not null,
            field text,
            times_seen integer not null default 1,
            first_seen_at timestamptz not null default now(),
            last_seen_at timestamptz not null default now()
        );
        create index refusal_event on refusal (event_id);
        create index refusal_age on refusal (last_seen_at);
    """)


def downgrade() -> None:
    run_sql("drop table refusal, waiting_event, subscription, duplicate, event, stream, catalog;")
    run_sql("drop type new_event, place;")
    downgrade_library(to=0)
