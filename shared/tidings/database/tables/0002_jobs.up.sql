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
    -- Which worker takes it: its queue's; the one for suspects, after two workers in a row died
    -- under it; or the one for finalisers, once it has an ending. While it is due but one of its
    -- slots is full, it is parked.
    lane text not null default 'queue',
    -- It is a subscriber's, and so a dead letter if it is discarded.
    subscribed boolean not null default false,
    -- The event that it works on, if any.
    event_id uuid,
    kind text not null,
    unique_key text,
    -- JSON: the name and limit of each slot that it needs.
    slots text,
    -- How it was given up, until its finaliser has committed.
    ending text,
    traceparent text,
    args text not null,
    -- The outcomes of the last 100 attempts, oldest first.
    attempts jsonb not null default '[]'
) with (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000);

create index tidings_job_waiting on tidings_job (kind, lane, run_at, id)
    where state in ('pending', 'retryable');
create index tidings_job_parked on tidings_job (slots, run_at, id)
    where lane = 'parked' and state in ('pending', 'retryable');
create index tidings_job_running on tidings_job (kind, run_at) where state = 'running';
create index tidings_job_finished on tidings_job (state, finished_at) where finished_at is not null;
create index tidings_job_event on tidings_job (event_id) where event_id is not null;
-- Only until its first claim: a job that has started may have read too early for a later change.
create unique index tidings_job_unique on tidings_job (kind, unique_key)
    where unique_key is not null and state = 'pending' and attempt = 0;

-- Updating the waiting twin locks it until the caller commits. Were it left alone, it could run
-- before the caller's change is visible, and that change would be swallowed.
create function tidings_enqueue(
    kind text, args text default '{}', unique_key text default null,
    run_at timestamptz default now(), event_id uuid default null, traceparent text default null,
    slots text default null
) returns bigint language plpgsql as $$
#variable_conflict use_column
declare
    job_id bigint;
begin
    insert into tidings_job as job (kind, args, unique_key, run_at, event_id, traceparent, slots)
    values ($1, $2, $3, $4, $5, $6, $7)
    on conflict (kind, unique_key)
        where unique_key is not null and state = 'pending' and attempt = 0
    do update set run_at = least(job.run_at, excluded.run_at)
    returning id into job_id;
    return job_id;
end $$;

create table tidings_schedule (
    kind text primary key,
    rule text not null,
    next_run_at timestamptz not null,
    -- A run is wanted apart from the rule: at start-up, or by an operator.
    requested boolean not null default false,
    last_run_at timestamptz,
    -- Newest first.
    recent_job_ids bigint[] not null default '{}'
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
