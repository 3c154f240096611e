create table tidings_schema (step integer primary key);

create type tidings_outbox_state as enum
    ('queued', 'running', 'retryable', 'published', 'dead_letter');

create table tidings_outbox (
    id uuid not null,
    -- Rises in commit order among the transactions that lock the same resource, and only there.
    seq bigint generated always as identity,
    created_at timestamptz not null default now(),
    -- When the row may be claimed: for a running row, the end of its lease.
    available_at timestamptz not null default now(),
    claimed_at timestamptz,
    published_at timestamptz,
    -- For a dead letter: when an operator dismissed it.
    confirmed_at timestamptz,
    replayed_at timestamptz,
    state tidings_outbox_state not null default 'queued',
    attempt integer not null default 0,
    failures integer not null default 0,
    -- Receipts for this attempt and earlier ones predate a replay, and confirm nothing.
    stale_through integer not null default 0,
    -- Rows with the same key reach the owner in seq order.
    order_key uuid,
    -- The row came early, and waits until all before it are confirmed.
    held boolean not null default false,
    receiver text not null default 'events',
    name text not null,
    catalog text,
    traceparent text,
    reason text,
    -- How the last 100 attempts before the current one ended.
    attempts jsonb,
    body text not null,
    primary key (id, receiver)
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000);

create index tidings_outbox_due on tidings_outbox (seq)
    where state in ('queued', 'running', 'retryable') and not held;
create index tidings_outbox_order on tidings_outbox (order_key, seq)
    where order_key is not null and confirmed_at is null and state <> 'dead_letter';
create index tidings_outbox_held on tidings_outbox (order_key, seq) where held;
create index tidings_outbox_unconfirmed on tidings_outbox (receiver, published_at, seq)
    where state = 'published' and confirmed_at is null;
create index tidings_outbox_confirmed on tidings_outbox (confirmed_at)
    where confirmed_at is not null;
create index tidings_outbox_settled on tidings_outbox (seq) where confirmed_at is not null;
create index tidings_outbox_dead on tidings_outbox (seq)
    where state = 'dead_letter' and confirmed_at is null;

-- What repair knows of each receiver.
create table tidings_receiver (
    name text primary key,
    answered_at timestamptz not null default '-infinity',
    -- The time of the latest send that was answered: now, one check ago, and two checks ago.
    answered_through timestamptz not null default '-infinity',
    checked_through timestamptz not null default '-infinity',
    lost_before timestamptz not null default '-infinity',
    checked_at timestamptz not null default '-infinity',
    probes integer not null default 0,
    probed_at timestamptz not null default '-infinity'
);

-- Every catalog that this service has run with, since an old outbox row still names its own.
create table tidings_catalog (
    hash text primary key,
    body text not null,
    announcements integer not null default 0,
    announce_at timestamptz default now(),
    confirmed boolean not null default false
);

create table tidings_audit (
    id bigint generated always as identity primary key,
    at timestamptz not null default now(),
    tenant_id text not null,
    user_id text not null,
    action text not null,
    target text not null,
    changed integer not null
);
