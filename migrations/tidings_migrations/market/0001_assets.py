"""Assets, their installs and their governance."""

from tidings.database.migrations import downgrade_library, run_sql, upgrade_library

revision = "0001"
down_revision = None


def upgrade() -> None:
    upgrade_library(to=3)
    run_sql("""
        create table asset (
            id bigint generated always as identity (start with 1001) primary key,
            tenant_id text not null,
            publisher_id text not null,
            name text not null,
            status text not null default 'published'
                check (status in ('published', 'delisted', 'recalled')),
            revision integer not null default 1,
            created_at timestamptz not null default now()
        );
        create index asset_of_tenant on asset (tenant_id, id);

        create table install (
            id bigint generated always as identity primary key,
            asset_id bigint not null references asset,
            user_id text not null,
            created_at timestamptz not null default now()
        );
        create index install_of_asset on install (asset_id, user_id);

        create table governance_preview (
            id bigint generated always as identity primary key,
            asset_id bigint not null references asset,
            asset_revision integer not null,
            action text not null,
            admin_id text not null,
            installs bigint not null,
            users bigint not null,
            risk_summary text not null,
            created_at timestamptz not null default now()
        );

        create table governance_action (
            id bigint generated always as identity primary key,
            tenant_id text not null,
            asset_id bigint not null references asset,
            preview_id bigint not null references governance_preview,
            action text not null,
            actor_id text not null,
            owner_id text not null,
            reason text not null,
            idempotency_key text not null,
            request_hash text not null,
            -- The asset and the preview, as they were just before the action.
            snapshot jsonb not null,
            status text not null,
            revision integer not null,
            created_at timestamptz not null default now(),
            unique (tenant_id, actor_id, idempotency_key),
            unique (asset_id, revision)
        );

        -- What those who took content from an asset must know about it.
        create table source_status (
            id bigint generated always as identity primary key,
            asset_id bigint not null references asset,
            action_id bigint not null unique references governance_action,
            status text not null,
            action_policy text not null,
            created_at timestamptz not null default now()
        );
    """)


def downgrade() -> None:
    run_sql("drop table source_status, governance_action, governance_preview, install, asset;")
    downgrade_library(to=0)
