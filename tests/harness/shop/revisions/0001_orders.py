from tidings.database.migrations import downgrade_library, run_sql, upgrade_library

revision = "0001"
down_revision = None


def upgrade():
    upgrade_library(to=3)
    run_sql("create table effect (id serial primary key, note text);")


def downgrade():
    run_sql("drop table effect;")
    downgrade_library(to=0)
