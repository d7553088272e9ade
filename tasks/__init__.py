"""One Prefect task per concern, at `tasks.NAME.NAME`. Each declares its own key, retries and slot."""
