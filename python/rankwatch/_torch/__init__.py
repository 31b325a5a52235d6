"""The glue that touches torch's private names. What depends on its version is here."""
