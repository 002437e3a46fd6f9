"""Azure ML through its Python SDK. The SDK takes seconds to import, so each use imports what it needs."""
