"""One Alembic history per service. A released revision is never edited."""
