"""The owner's end of a journal. Only the code in this folder changes what is staged."""
