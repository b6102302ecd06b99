"""What both the compiler and the runtime use. It imports neither."""

import time

IMPORTED_AT = time.time()  # A module whose file has changed since may be out of date in this process.
