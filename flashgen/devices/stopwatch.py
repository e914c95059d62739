"""Times launches by CUDA graph replay. Both events are nodes of the graph, so no host delay falls between them."""

import ctypes
import functools
from collections.abc import Callable, Sequence

from flashgen.devices.base import Capture, Launcher, Timing
from flashgen.devices.context import Context
from flashgen.devices.driver import api, call, read
from flashgen.devices.nvml import Monitor


class Stopwatch:
    def __init__(
        self,
        context: Context,
        monitor: Monitor,
        launcher: Launcher,
        calls: Sequence[Sequence[int]],
        capture: Capture | None,
    ) -> None:
        self._context, self._monitor, self._launches = context, monitor, len(calls)
        self._start, self._end = context.call("cuEventCreate", 0), context.call("cuEventCreate", 0)
        context.destroy_with(self, "cuEventDestroy", self._start)
        context.destroy_with(self, "cuEventDestroy", self._end)

        def queue(stream: int) -> None:
            # Without this flag a captured event only orders streams, and takes no time stamp.
            external = int(api().CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
            context.call("cuEventRecordWithFlags", self._start, stream, external)
            for addresses in calls:
                launcher(stream, *addresses)
            context.call("cuEventRecordWithFlags", self._end, stream, external)

        self._replay = (capture or self._capture)(queue)

    def _capture(self, queue: Callable[[int], None]) -> Callable[[], None]:
        context = self._context
        with context.entered():
            stream = call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
            context.destroy_with(self, "cuStreamDestroy", stream)
            call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                queue(int(stream))
            except BaseException:
                api().cuStreamEndCapture(stream)
                raise
            graph = call("cuStreamEndCapture", stream)
            context.destroy_with(self, "cuGraphDestroy", graph)
            executable = call("cuGraphInstantiate", graph, 0)
            context.destroy_with(self, "cuGraphExecDestroy", executable)
        return functools.partial(context.call, "cuGraphLaunch", executable, 0)

    def __call__(self) -> Timing:
        """Replays the graph on the default stream, after any work there that fills the buffers."""
        self._replay()
        with self._context.entered():
            call("cuStreamSynchronize", 0)
            # Version 13 of the bindings would need the CUDA 12.8 version of this function.
            ms = read("cuEventElapsedTime", ctypes.c_float(), self._start, self._end).value
        return Timing(ms / self._launches, self._monitor.clock_mhz(), self._monitor.throttled())
