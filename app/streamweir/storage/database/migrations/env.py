"""Alembic's entry point. It runs in the transaction that was passed to `upgrade_schema`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
