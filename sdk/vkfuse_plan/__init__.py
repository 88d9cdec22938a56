"""What the client and the daemon agree on: operations, graphs, fusion, plans and messages. No I/O."""
