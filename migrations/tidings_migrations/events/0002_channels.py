"""The feed, webhooks and mail."""

from tidings.database.migrations import run_sql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql("""
        create index event_read on event (stream, position) where read;

        create table endpoint (
            id bigint generated always as identity primary key,
            stream uuid not null,
            tenant_id text not null,
            owner_id text not null,
            url text not null,
            patterns text[] not null,
            -- Encrypted. The one before a rotation signs too, for a day.
            secret text not null,
            old_secret text,
            rotated_at timestamptz,
            disabled_reason text,
            -- Failed attempts in a row, and for how long they have been seen to go on.
            failures integer not null default 0,
            failing_since timestamptz,
            failing_for interval not null default '0',
            failed_at timestamptz,
            cool_until timestamptz,
            -- The tests, redeliveries and recoveries that its owner has asked for in this minute.
            asks integer not null default 0,
            asks_since timestamptz,
            created_at timestamptz not null default now()
        );
        create index endpoint_owner on endpoint (stream, id);

        -- No foreign keys: deleting a long log with its endpoint would hold up the owner's stream.
        create table delivery (
            id bigint generated always as identity primary key,
            endpoint_id bigint not null,
            event_id uuid not null,
            name text not null,
            state text not null default 'pending',
            -- The only job that may work on it, and when that was queued.
            job_id bigint not null,
            queued_at timestamptz not null default now(),
            created_at timestamptz not null default now(),
            finished_at timestamptz,
            -- The last 50, oldest first.
            attempts jsonb not null default '[]',
            unique (event_id, endpoint_id)
        );
        create index delivery_log on delivery (endpoint_id, id);
        create index delivery_log_by_state on delivery (endpoint_id, state, id);
        create index delivery_age on delivery (created_at);

        create table mailbox (
            stream uuid primary key,
            address text not null,
            patterns text[] not null,
            confirmed_at timestamptz,
            unsubscribe_token text not null unique
        );

        create table mail (
            id bigint generated always as identity primary key,
            -- The left half of its Message-ID.
            key uuid not null unique,
            stream uuid not null,
            -- Both null for a confirmation.
            event_id uuid,
            name text,
            address text not null,
            state text not null,
            reason text,
            created_at timestamptz not null default now(),
            sent_at timestamptz
        );
        create index mail_log on mail (stream, id);
        create index mail_counted on mail (stream, name, created_at) where state <> 'suppressed';
        create index mail_event on mail (event_id);
        create index mail_age on mail (created_at);

        create table mail_confirmation (
            token_hash text primary key,
            stream uuid not null,
            address text not null,
            expires_at timestamptz not null
        );
        create index mail_confirmation_owner on mail_confirmation (stream);

        -- The times at which a limit was used in the last hour.
        create table mail_allowance (
            key uuid primary key,
            uses timestamptz[] not null default '{}',
            used_at timestamptz not null default now()
        );
    """)


def downgrade() -> None:
    run_sql("""
        drop table mail_allowance, mail_confirmation, mail, mailbox, delivery, endpoint;
        drop index event_read;
        update stream set has_channels = false where has_channels;
    """)
