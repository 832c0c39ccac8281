"""Tools: typed functions, ready schemas, search and MCP."""
