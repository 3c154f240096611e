"""Tasks, and the pieces of their output."""

from tidings.database.migrations import downgrade_library, run_sql, upgrade_library

revision = "0001"
down_revision = None


def upgrade() -> None:
    upgrade_library(to=3)
    run_sql("""
        create function random_tag() returns bigint language sql volatile
            return floor(random() * 2 ^ 52)::bigint;

        create table task (
            id bigint generated always as identity primary key,
            -- Names its stream and its fact. Unlike the id, it is not given out again after a
            -- restore from a backup.
            key uuid not null unique default gen_random_uuid(),
            tenant_id text not null,
            owner_id text not null,
            idempotency_key text,
            request_hash text not null,
            job_id bigint,
            state text not null default 'pending'
                check (state in ('pending', 'running', 'done', 'failed', 'cancelled')),
            messages jsonb,
            max_tokens integer not null,
            model text,
            finish_reason text,
            prompt_tokens integer,
            completion_tokens integer,
            error_code text,
            pruned boolean not null default false,
            -- The task's sequence: a restart at `start`, then pieces, and once the task has
            -- finished its last frame, which is `head`.
            start bigint not null default 1,
            start_tag bigint not null default 0,
            head bigint not null default 1,
            head_tag bigint not null default 0,
            created_at timestamptz not null default now(),
            finished_at timestamptz
        );
        create index task_of_owner on task (tenant_id, owner_id, id);
        create index task_active on task (tenant_id, owner_id) where finished_at is null;
        create index task_unpruned on task (finished_at) where not pruned;
        create unique index task_idempotency on task (tenant_id, owner_id, idempotency_key)
            where idempotency_key is not null;

        create table piece (
            task_id bigint not null references task,
            number bigint not null,
            tag bigint not null,
            -- UTF-8. A model can write NUL, which `text` refuses.
            content bytea not null,
            created_at timestamptz not null default now(),
            primary key (task_id, number)
        );
        create index piece_age on piece (created_at);
    """)


def downgrade() -> None:
    run_sql("drop table piece, task; drop function random_tag;")
    downgrade_library(to=0)
