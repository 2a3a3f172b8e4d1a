"""The Litestar layer: routes, authentication, error responses, request IDs and the /docs page."""
