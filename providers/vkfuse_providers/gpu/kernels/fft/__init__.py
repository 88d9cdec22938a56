"""FFTs. `transform.py` lists the passes of one, and `dispatch.py` makes a dispatch of each."""
