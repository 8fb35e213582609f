"""The arguments of native convolutions and scans: the structures of native/recurrence.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

from engine_service.kernels.cpu.structures import Kind, NormFields, address, fields, norm_fields
from engine_service.kernels.layout import LayerState
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Convolution, Scan


class _Slots(Structure):
    _fields_ = fields((c_void_p, "pool places tables run_lengths reads writes"), (c_int64, "block_bytes"))


class _ConvolveOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output weight bias"),
        (c_int64, "width channels piece_channels taps activation"),
        (_Slots, "slots"),
    )


class _ScanOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output rate step_bias skip"),
        (c_int64, "rule width heads groups key_dim value_dim"),
        (c_double, "least_step most_step"),
        (NormFields, "norm"),
        (_Slots, "slots"),
    )


def _slots(state: LayerState, rows: PagedRows) -> _Slots:
    tensors = rows.pool, rows.state_places[state], rows.tables, rows.run_lengths, rows.state_reads, rows.state_writes
    return _Slots(*map(address, tensors), rows.layout.block_bytes)


def convolve_op(convolution: Convolution, width: int, rows: PagedRows) -> Structure:
    return _ConvolveOp(
        kind=Kind.CONVOLVE,
        weight=address(convolution.weight),
        bias=address(convolution.bias),
        width=width,
        channels=convolution.channels,
        piece_channels=convolution.piece_channels,
        taps=convolution.taps,
        activation=convolution.activation,
        slots=_slots(convolution.state, rows),
    )


def scan_op(scan: Scan, rows: PagedRows) -> Structure:
    return _ScanOp(
        kind=Kind.SCAN,
        rate=address(scan.rate),
        step_bias=address(scan.step_bias),
        skip=address(scan.skip),
        rule=scan.rule,
        width=sum(scan.input_widths),
        heads=scan.heads,
        groups=scan.groups,
        key_dim=scan.key_dim,
        value_dim=scan.value_dim,
        least_step=scan.step_limits[0],
        most_step=scan.step_limits[1],
        norm=norm_fields(scan.norm),
        slots=_slots(scan.state, rows),
    )
