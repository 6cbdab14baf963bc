"""The operator's routes: speculation, metrics, usage, logs, the console and the API's docs."""
