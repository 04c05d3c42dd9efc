//! Between `TensorProto` and [`Tensor`].

use bytemuck::NoUninit;
use prost::bytes::Bytes;
use prost::encoding::decode_varint;
use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_tensor::{Allocator, Buffer, BufferMut, DType, Shape, Tensor, raw};

use super::generated::tensor_shape_proto::Dim;
use super::generated::{DataType, TensorProto, TensorShapeProto};
use crate::read::{normalise_bools, reserve_strings};

/// The name of a `DataType` number, whether or not we support it.
pub fn dtype_name(code: i32) -> String {
    match (DType::from_number(code), DataType::try_from(code)) {
        (Some(dtype), _) => dtype.to_string(),
        (None, Ok(other)) => other.as_str_name().trim_start_matches("DT_").to_lowercase(),
        (None, Err(_)) => format!("number {code}"),
    }
}

/// The dtype with this `DataType` number, or an error that names the unsupported dtype.
pub fn dtype_from_proto(code: i32) -> Result<DType> {
    DType::from_code(code)
        .ok_or_else(|| error!(Unimplemented, "the dtype {} is not supported", dtype_name(code)))
}

/// Builds the tensor that `proto` describes.
pub fn tensor_from_proto(proto: &TensorProto, memory: &dyn Allocator) -> Result<Tensor> {
    let dtype = dtype_from_proto(proto.dtype)?;
    let shape =
        proto.tensor_shape.as_ref().map_or_else(|| Ok(Shape::default()), shape_from_proto)?;
    if dtype == DType::String {
        return raw::from_strings(memory, &shape, &strings(proto, shape.elements())?);
    }
    let mut buffer = if proto.tensor_content.is_empty() {
        let mut buffer = BufferMut::new(memory, shape.bytes(dtype)?)?;
        expand_list(proto, dtype, &mut buffer)?;
        buffer
    } else {
        BufferMut::copy_of(memory, &proto.tensor_content)?
    };
    if dtype == DType::Bool {
        normalise_bools(&mut buffer);
    }
    raw::from_parts(dtype, shape, buffer.freeze())
}

/// Converts `tensor` to a message, which shares its bytes.
pub fn tensor_to_proto(tensor: &Tensor) -> TensorProto {
    struct Shared(Buffer);
    impl AsRef<[u8]> for Shared {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let mut proto = TensorProto {
        dtype: tensor.dtype() as i32,
        tensor_shape: Some(shape_to_proto(tensor.shape())),
        ..TensorProto::default()
    };
    match tensor.strings() {
        Ok(strings) => proto.string_val = strings.map(Bytes::copy_from_slice).collect(),
        Err(_) => proto.tensor_content = Bytes::from_owner(Shared(raw::buffer(tensor).clone())),
    }
    proto
}

pub(crate) fn shape_to_proto(dims: &[usize]) -> TensorShapeProto {
    let dim = dims.iter().map(|&size| Dim { size: size as i64, name: String::new() });
    TensorShapeProto { dim: dim.collect(), unknown_rank: false }
}

pub(crate) fn shape_from_proto(proto: &TensorShapeProto) -> Result<Shape> {
    let dims: Option<Vec<_>> = proto.dim.iter().map(|dim| dim.size.try_into().ok()).collect();
    match dims {
        Some(dims) if !proto.unknown_rank => Shape::new(&dims),
        _ => bail!(InvalidArgument, "a tensor's shape has unknown or negative dimensions"),
    }
}

fn expand_list(proto: &TensorProto, dtype: DType, out: &mut [u8]) -> Result<()> {
    fn pairs<T>(parts: &[T]) -> Result<&[[T; 2]]> {
        let (pairs, odd) = parts.as_chunks();
        ensure!(odd.is_empty(), InvalidArgument, "a complex value lacks its imaginary part");
        Ok(pairs)
    }
    match dtype {
        DType::F16 | DType::BF16 => expand(&proto.half_val, out, |bits| bits as u16),
        DType::F32 => expand(&proto.float_val, out, |x| x),
        DType::F64 => expand(&proto.double_val, out, |x| x),
        DType::I8 | DType::U8 => expand(&proto.int_val, out, |x| x as u8),
        DType::I16 | DType::U16 => expand(&proto.int_val, out, |x| x as u16),
        DType::I32 => expand(&proto.int_val, out, |x| x),
        DType::I64 => expand(&proto.int64_val, out, |x| x),
        DType::U32 => expand(&proto.uint32_val, out, |x| x),
        DType::U64 => expand(&proto.uint64_val, out, |x| x),
        DType::Complex64 => expand(pairs(&proto.scomplex_val)?, out, |x| x),
        DType::Complex128 => expand(pairs(&proto.dcomplex_val)?, out, |x| x),
        DType::Bool => expand(&proto.bool_val, out, |x| x),
        _ => bail!(Unimplemented, "a {dtype} tensor has no list of values"),
    }
}

/// Writes `values` and repeats the last to fill `out`, or writes zeros if there are none.
fn expand<V: Copy, T: NoUninit>(values: &[V], out: &mut [u8], narrow: fn(V) -> T) -> Result<()> {
    check_count(values.len(), out.len() / size_of::<T>())?;
    let Some(last) = values.last() else {
        out.fill(0);
        return Ok(());
    };
    let values = values.iter().chain(std::iter::repeat(last));
    for (element, &value) in out.chunks_exact_mut(size_of::<T>()).zip(values) {
        element.copy_from_slice(bytemuck::bytes_of(&narrow(value)));
    }
    Ok(())
}

fn check_count(values: usize, elements: usize) -> Result<()> {
    // TensorFlow writes one value for a constant that fills an empty shape.
    let fits = values <= elements.max(1);
    ensure!(fits, InvalidArgument, "a tensor of {elements} elements lists {values} values");
    Ok(())
}

fn strings(proto: &TensorProto, count: usize) -> Result<Vec<&[u8]>> {
    let mut strings = reserve_strings(count)?;
    let content = &proto.tensor_content[..];
    if content.is_empty() {
        check_count(proto.string_val.len(), count)?;
        strings.extend(proto.string_val.iter().map(|string| &string[..]));
        strings.resize(count, strings.last().copied().unwrap_or_default());
        return Ok(strings);
    }
    let wrong = || error!(InvalidArgument, "a tensor's content does not hold {count} strings");
    let mut lengths = content;
    let mut text = content;
    for _ in 0..count {
        decode_varint(&mut text).map_err(|_| wrong())?;
    }
    for _ in 0..count {
        let len = decode_varint(&mut lengths).map_err(|_| wrong())?;
        strings.push(text.split_off(..len as usize).ok_or_else(wrong)?);
    }
    if text.is_empty() { Ok(strings) } else { Err(wrong()) }
}
