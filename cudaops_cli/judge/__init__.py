"""Private. Judges results, ours or anyone's, and says what is wrong with them."""
