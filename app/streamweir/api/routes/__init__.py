"""The native routes. `registry.py` lists their routers."""
