"""Records the core's inputs and steps in files, and reads them back for `policy replay` and `policy extract`.

core input -> recorder.py -> line (schema.py) -> writer.py -> files.py
file -> reader.py -> line -> playback.py -> core input
"""
