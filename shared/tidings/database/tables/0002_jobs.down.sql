alter table tidings_catalog drop column unmatched;
alter table tidings_outbox drop column subscribers;
drop function tidings_enqueue;
drop table tidings_received, tidings_schedule, tidings_job;
drop type tidings_job_state;
