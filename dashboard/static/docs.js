// FastAPI's own page starts Swagger UI from an inline script, which the content security policy forbids.
"use strict";

SwaggerUIBundle({ url: "openapi.json", dom_id: "#docs", validatorUrl: null });
