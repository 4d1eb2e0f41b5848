"""Text generation with a GPT or a BART."""
