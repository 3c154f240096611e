"""Source connections, their scans and changes, and their items."""

from tidings.database.migrations import downgrade_library, run_sql, upgrade_library

revision = "0001"
down_revision = None


def upgrade() -> None:
    upgrade_library(to=3)
    run_sql("""
        create table connection (
            id bigint generated always as identity primary key,
            tenant_id text not null,
            owner_id text not null,
            name text not null,
            kind text not null check (kind in ('folder', 'snapshot')),
            path text not null,
            manifest text not null,
            ledger text not null,
            auto_apply boolean not null,
            disabled boolean not null default false,
            scan_every_seconds integer,
            next_scan_at timestamptz,
            market_asset_id bigint,
            -- Its market asset was recalled, and no admin has rechecked it since.
            blocked boolean not null default false,
            health text not null default 'unknown' check (health in ('unknown', 'ok', 'failing')),
            -- The latest scan that ended, that completed, and that was applied.
            ended_scan_id bigint,
            completed_scan_id bigint,
            applied_scan_id bigint,
            created_at timestamptz not null default now()
        );
        create index connection_of_tenant on connection (tenant_id, id);
        create index connection_of_owner on connection (tenant_id, owner_id, id);
        create index connection_due on connection (next_scan_at) where next_scan_at is not null;

        create table scan (
            id bigint generated always as identity primary key,
            connection_id bigint not null references connection,
            state text not null default 'pending'
                check (state in ('pending', 'running', 'completed', 'failed')),
            scheduled boolean not null,
            observed integer not null default 0,
            unchanged integer not null default 0,
            added integer not null default 0,
            updated integer not null default 0,
            over_limit integer not null default 0,
            missing integer not null default 0,
            skipped integer not null default 0,
            planned_uploads integer generated always as (added + updated) stored,
            snapshot_hash text,
            error_code text,
            error_reason text,
            -- It is applied, and its owner has yet to hear that its changes are searchable.
            awaits_index boolean not null default false,
            created_at timestamptz not null default now(),
            started_at timestamptz,
            finished_at timestamptz,
            applied_at timestamptz
        );
        create index scan_of_connection on scan (connection_id, id);
        create index scan_age on scan (finished_at);
        create unique index scan_one_active on scan (connection_id)
            where state in ('pending', 'running');

        create table item (
            id bigint generated always as identity primary key,
            connection_id bigint not null references connection,
            external_id text not null,
            -- Blocked: over the size limit. Unavailable: gone from the source, for now.
            state text not null check (state in ('available', 'blocked', 'unavailable')),
            version integer not null,
            title text not null,
            revision text not null,
            -- From the connection's path.
            path text not null,
            size_bytes bigint,
            created_at timestamptz not null default now(),
            updated_at timestamptz not null default now(),
            unique (connection_id, external_id)
        );
        create index item_of_connection on item (connection_id, id);

        create table item_version (
            item_id bigint not null,
            version integer not null,
            scan_id bigint not null,
            revision text not null,
            size_bytes bigint,
            created_at timestamptz not null default now(),
            primary key (item_id, version)
        );

        create table change (
            id bigint generated always as identity,
            scan_id bigint not null,
            -- `blocked` carries an item over the limit to the apply, and is shown as no change.
            change_type text not null
                check (change_type in ('added', 'updated', 'unavailable', 'blocked')),
            source_item_id bigint,
            external_id text not null,
            title text,
            revision text,
            path text,
            observed_size_bytes bigint,
            created_at timestamptz not null default now(),
            primary key (scan_id, id)
        );

        -- A folder's files as last read, so that an unchanged one need not be read again.
        create table file_stamp (
            connection_id bigint not null,
            path text not null,
            stamp text not null,
            revision text not null,
            primary key (connection_id, path)
        );

        create table recalled_asset (
            tenant_id text not null,
            asset_id bigint not null,
            primary key (tenant_id, asset_id)
        );

        create table recheck (
            id bigint generated always as identity primary key,
            connection_id bigint not null references connection,
            actor_id text not null,
            reason text not null,
            created_at timestamptz not null default now()
        );
        create index recheck_of_connection on recheck (connection_id, id);
    """)


def downgrade() -> None:
    run_sql("""
        drop table recheck, recalled_asset, file_stamp, change, item_version, item;
        drop table scan, connection;
    """)
    downgrade_library(to=0)
