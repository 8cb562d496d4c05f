"""The bundled tasks. Importing this package registers their ids."""
