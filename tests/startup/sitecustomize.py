"""Each Python process that a test starts runs this first, and then starts and ends sooner.

Full garbage collections, during imports and at exit, are a fifth of what importing a framework
costs. Young garbage is collected as usual.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
