"""The script that Alembic runs to migrate. It uses the connection that `upgrade` hands it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
