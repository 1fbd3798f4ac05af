"""The speed benchmark. `docs/reports.md` defines its figures."""
