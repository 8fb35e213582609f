"""The arguments of native attention: the structure of native/attention_op.h, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

from engine_service.kernels.attention import Attention
from engine_service.kernels.cpu.structures import Kind, NormFields, address, fields, norm_fields
from engine_service.kernels.paging import PagedRows


class _AttentionOp(Structure):
    _fields_ = fields(
        (c_int64, "kind"),
        (c_void_p, "input output layer_start"),
        (c_int64, "block_bytes head_bytes element_bytes heads kv_heads head_dim padded_dim latent_dim"),
        (c_int64, "input_width query_dim result_dim stores takes_values causal window"),
        (c_double, "scale soft_cap"),
        (c_void_p, "distance_bias"),
        (c_int64, "reach"),
        (c_void_p, "sinks rotation rotation_axes"),
        (c_int64, "rotated_dim rotates_neighbours"),
        (NormFields, "query_norm key_norm value_norm"),
        (c_void_p, "key_projection value_projection"),
        (c_void_p, "tables positions height_positions width_positions indexes key_ends table_starts lengths"),
    )


def attention_op(attention: Attention, rows: PagedRows) -> Structure:
    layout, cache = rows.layout, attention.cache
    table_starts, lengths = attention.tables_of(rows)
    key_projection, value_projection = attention.up_projections or (None, None)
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
        latent_dim=cache.latent_dim,
        input_width=attention.input_width,
        query_dim=attention.query_dim,
        result_dim=attention.result_dim,
        stores=attention.stores,
        takes_values=attention.takes_values,
        causal=attention.causal,
        window=cache.window,
        scale=attention.scale,
        soft_cap=attention.soft_cap,
        distance_bias=address(attention.distance_bias),
        reach=0 if attention.distance_bias is None else attention.distance_bias.shape[1] // 2,
        sinks=address(attention.sinks),
        rotation=address(attention.rotation),
        rotation_axes=address(attention.rotation_axes),
        rotated_dim=attention.rotated_dim,
        rotates_neighbours=attention.rotates_neighbours,
        query_norm=norm_fields(attention.query_norm),
        key_norm=norm_fields(attention.key_norm),
        value_norm=norm_fields(attention.value_norm),
        key_projection=address(key_projection),
        value_projection=address(value_projection),
        tables=rows.tables.data_ptr(),
        positions=rows.positions.data_ptr(),
        height_positions=rows.height_positions.data_ptr(),
        width_positions=rows.width_positions.data_ptr(),
        indexes=rows.indexes.data_ptr(),
        key_ends=address(attention.key_ends_of(rows)),
        table_starts=table_starts.data_ptr(),
        lengths=lengths.data_ptr(),
    )
