"""The arguments of native attention: the structure of native/attention_op.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

from engine_service.kernels.attention import Attention
from engine_service.kernels.cpu.structures import Kind, NormFields, address, fields, norm_fields
from engine_service.kernels.paging import PagedRows


class _AttentionOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output layer_start"),
        (c_int64, "block_bytes head_bytes element_bytes heads kv_heads head_dim padded_dim stores causal window"),
        (c_double, "scale soft_cap"),
        (c_void_p, "distance_bias"),
        (c_int64, "reach"),
        (c_void_p, "rotation"),
        (NormFields, "query_norm key_norm"),
        (c_void_p, "tables positions indexes table_starts lengths"),
    )


def attention_op(attention: Attention, rows: PagedRows) -> Structure:
    layout, cache = rows.layout, attention.cache
    table_starts, lengths = attention.tables_of(rows)
    return _AttentionOp(
        kind=Kind.ATTENTION,
        layer_start=rows.pool.data_ptr() + layout.places[cache].offset,
        block_bytes=layout.block_bytes,
        head_bytes=layout.head_bytes(cache),
        element_bytes=layout.dtype.itemsize,
        heads=attention.heads,
        kv_heads=cache.kv_heads,
        head_dim=cache.head_dim,
        padded_dim=cache.padded_dim,
        stores=not attention.reads_source,
        causal=attention.causal,
        window=cache.window,
        scale=attention.scale,
        soft_cap=attention.soft_cap,
        distance_bias=address(attention.distance_bias),
        reach=0 if attention.distance_bias is None else attention.distance_bias.shape[1] // 2,
        rotation=address(attention.rotation),
        query_norm=norm_fields(attention.query_norm),
        key_norm=norm_fields(attention.key_norm),
        tables=rows.tables.data_ptr(),
        positions=rows.positions.data_ptr(),
        indexes=rows.indexes.data_ptr(),
        table_starts=table_starts.data_ptr(),
        lengths=lengths.data_ptr(),
    )
