drop table tidings_catalog_offer;
drop function
    tidings_emit(text, text, text, jsonb, text, bigint, bigint, text, text, timestamptz, text),
    tidings_emit(
        text, text, text, jsonb, text, text, bigint, text, text, timestamptz, text, boolean
    ),
    tidings_wire_value, tidings_digest, tidings_keep_catalog;
alter table tidings_catalog drop column declarations, drop column registered_at, drop column seen_at;
