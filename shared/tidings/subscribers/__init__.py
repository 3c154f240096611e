"""Subscribers: jobs that a service gets, once each, for accepted events of any source."""
