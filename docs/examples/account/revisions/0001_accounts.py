"""Accounts, their devices, and the projection of installs."""

from tidings.database.migrations import downgrade_library, run_sql, upgrade_library

revision = "0001"
down_revision = None


def upgrade() -> None:
    upgrade_library(to=3)
    run_sql("""
        create table account (
            id bigint generated always as identity primary key,
            tenant_id text not null,
            user_id text not null,
            revision integer not null default 1,
            address text,
            plan text not null default 'free',
            used integer not null default 0,
            refilled_on date not null default current_date,
            unique (tenant_id, user_id)
        );
        create table device (
            account_id bigint references account,
            name text,
            primary key (account_id, name)
        );
        create table install (
            id bigint primary key,
            asset_id bigint not null,
            tenant_id text not null,
            user_id text not null,
            installed_at timestamptz not null,
            synced_from uuid not null,
            synced_at timestamptz not null default now()
        );
        create index install_owner on install (tenant_id, user_id, id);
    """)


def downgrade() -> None:
    run_sql("drop table install, device, account;")
    downgrade_library(to=0)
