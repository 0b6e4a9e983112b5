"""Tables of clips, as people save them: finding their rows, and what each column means."""
