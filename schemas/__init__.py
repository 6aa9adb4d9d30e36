"""The records on the wire, and the catalogues of metrics and alert kinds."""
