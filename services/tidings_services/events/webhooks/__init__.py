"""Signed deliveries to the endpoints that owners register."""
