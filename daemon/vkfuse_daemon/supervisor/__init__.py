"""The process that holds the runtime directory and keeps a serving process alive. It imports nothing heavy."""
