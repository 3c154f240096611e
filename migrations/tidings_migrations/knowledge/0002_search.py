"""The search index, and the triggers that keep it current."""

from tidings.database.migrations import run_sql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql("""
        -- English stems, with the stop words kept, so that "IT" or "The Who" can be found.
        create text search dictionary every_stem (template = snowball, language = english);
        create text search configuration every_word (copy = english);
        alter text search configuration every_word
            alter mapping replace english_stem with every_stem;

        -- No foreign keys: the index job removes what belonged to a deleted item.
        create table document (
            item_id bigint primary key,
            status text not null check (status in ('indexed', 'partial', 'unreadable', 'waiting')),
            -- The item's revision that was indexed, and the version of the code that did it.
            revision text,
            index_version integer
        );

        -- What is searched. A document has several only if one tsvector cannot hold its terms.
        create table section (
            item_id bigint not null,
            number integer not null,
            terms tsvector not null,
            primary key (item_id, number)
        );
        create index section_terms on section using gin (terms);

        -- What snippets are cut from.
        create table passage (
            item_id bigint not null,
            number integer not null,
            text text not null,
            terms tsvector not null,
            primary key (item_id, number)
        );

        create table stale_item (
            item_id bigint primary key,
            connection_id bigint not null,
            -- New with every write, so that the job can tell that what it has read is out of date.
            token bigint generated always as identity,
            tries integer not null default 0,
            due_at timestamptz not null default now()
        );
        create index stale_item_due on stale_item (connection_id, due_at, item_id);

        create function queue_indexing(connection_id bigint) returns bigint language sql as $$
            select tidings_enqueue(
                'knowledge.index', json_build_object('connection_id', $1)::text, $1::text
            )
        $$;

        create function note_changed_items() returns trigger language plpgsql as $$
        begin
            insert into stale_item (item_id, connection_id) select id, connection_id from changed
            on conflict (item_id) do update
            set connection_id = excluded.connection_id, token = default, tries = 0, due_at = now();
            perform queue_indexing(connection_id)
            from (select distinct connection_id from changed order by 1) as touched;
            return null;
        end $$;
        create trigger item_inserted after insert on item referencing new table as changed
            for each statement execute function note_changed_items();
        create trigger item_updated after update on item referencing new table as changed
            for each statement execute function note_changed_items();
        create trigger item_deleted after delete on item referencing old table as changed
            for each statement execute function note_changed_items();

        -- A source that has just been read, or let back in, need not sit out its backoff.
        create function resume_indexing() returns trigger language plpgsql as $$
        begin
            update stale_item set due_at = now() where connection_id = new.id and due_at > now();
            if found or old.blocked then
                perform queue_indexing(new.id);
            end if;
            return null;
        end $$;
        create trigger connection_resumed after update on connection for each row
            when (old.completed_scan_id <> new.completed_scan_id or old.blocked and not new.blocked)
            execute function resume_indexing();

        create index scan_awaiting_index on scan (connection_id, id) where awaits_index;
    """)


def downgrade() -> None:
    run_sql("""
        drop index scan_awaiting_index;
        drop function resume_indexing, note_changed_items, queue_indexing cascade;
        drop table stale_item, passage, section, document;
        drop text search configuration every_word;
        drop text search dictionary every_stem;
    """)
