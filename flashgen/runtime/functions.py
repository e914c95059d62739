from flashgen.runtime.dispatch import DISPATCHERS as DISPATCHERS
