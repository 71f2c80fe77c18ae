"""What runs inside the recorded program, whose Python may have torch and nothing else.

It is loaded there under another name, so it imports its own modules relatively, and no orthotrain.
"""
