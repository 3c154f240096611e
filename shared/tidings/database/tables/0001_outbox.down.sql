drop table tidings_audit, tidings_catalog, tidings_receiver, tidings_outbox, tidings_schema;
drop type tidings_outbox_state;
