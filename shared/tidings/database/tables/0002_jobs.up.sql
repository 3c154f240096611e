create type tidings_job_state as enum
    ('pending', 'running', 'retryable', 'completed', 'discarded', 'cancelled');

create table tidings_job (
    id bigint generated always as identity primary key,
    created_at timestamptz not null default now(),
    -- When the job may be claimed: for a running job, the end of its lease.
    run_at timestamptz not null default now(),
    started_at timestamptz,
    finished_at timestamptz,
    state tidings_job_state not null default 'pending',
    attempt integer not null default 0,
    failures integer not null default 0,
    -- Two workers in a row died under it, so it runs apart from other such jobs.
    suspect boolean not null default false,
    -- It is a subscriber's, and so a dead letter if it is discarded.
    subscribed boolean not null default false,
    -- The event that it works on, if any.
    event_id uuid,
    kind text not null,
    unique_key text,
    traceparent text,
    args text not null,
    -- The outcomes of the last 100 attempts, oldest first.
    attempts jsonb not null default '[]'
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000);

create index tidings_job_waiting on tidings_job (kind, suspect, run_at, id)
    where state in ('pending', 'retryable');
create index tidings_job_running on tidings_job (kind, run_at) where state = 'running';
create index tidings_job_finished on tidings_job (state, finished_at) where finished_at is not null;
create index tidings_job_event on tidings_job (event_id) where event_id is not null;
-- Only until its first claim: a job that has started may have read too early for a later change.
create unique index tidings_job_unique on tidings_job (kind, unique_key)
    where unique_key is not null and state = 'pending' and attempt = 0;

create table tidings_schedule (
    kind text primary key,
    rule text not null,
    next_run_at timestamptz not null,
    -- A run is wanted apart from the rule: at start-up, or by an operator.
    requested boolean not null default false,
    last_run_at timestamptz
);

-- A subscriber's dedupe keys.
create table tidings_received (
    event_id uuid not null,
    subscriber text not null,
    received_at timestamptz not null,
    primary key (event_id, subscriber)
);
create index tidings_received_age on tidings_received (received_at);

-- In the events service's outbox: which of the receiver's subscribers a row is for.
alter table tidings_outbox add column subscribers text;
-- The catalog's subscriptions that match no event that the store knows.
alter table tidings_catalog add column unmatched text[] not null default '{}';
