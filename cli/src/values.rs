//! Formats a tensor's elements as text or JSON.

use serde_json::{Value, json};
use tensorlane_tensor::{Complex, DType, Element, Tensor, bf16, f16};

/// A larger tensor's values are left out of JSON; `--out` stores any size.
const MAX_JSON: usize = 1 << 16;
/// The most rows and columns shown to a person.
const MAX_SHOWN: usize = 12;

/// The element at `index`. A complex number becomes a pair, and NaN or infinity becomes a string.
fn element(tensor: &Tensor, index: usize) -> Option<Value> {
    fn get<T: Element>(tensor: &Tensor, index: usize) -> Option<T> {
        tensor.as_slice().ok()?.get(index).copied()
    }
    /// Converts through the shortest decimal text, so that the float32 0.1 is not 0.10000000149.
    fn float(value: impl ToString) -> Value {
        let text = value.to_string();
        text.parse::<f64>().ok().filter(|it| it.is_finite()).map_or(text.into(), Value::from)
    }
    fn complex(value: Complex<impl ToString>) -> Value {
        json!([float(value.re), float(value.im)])
    }
    match tensor.dtype() {
        DType::F16 => get::<f16>(tensor, index).map(float),
        DType::BF16 => get::<bf16>(tensor, index).map(float),
        DType::F32 => get::<f32>(tensor, index).map(float),
        DType::F64 => get::<f64>(tensor, index).map(float),
        DType::I8 => get::<i8>(tensor, index).map(Value::from),
        DType::I16 => get::<i16>(tensor, index).map(Value::from),
        DType::I32 => get::<i32>(tensor, index).map(Value::from),
        DType::I64 => get::<i64>(tensor, index).map(Value::from),
        DType::U8 => get::<u8>(tensor, index).map(Value::from),
        DType::U16 => get::<u16>(tensor, index).map(Value::from),
        DType::U32 => get::<u32>(tensor, index).map(Value::from),
        DType::U64 => get::<u64>(tensor, index).map(Value::from),
        DType::Complex64 => get::<Complex<f32>>(tensor, index).map(complex),
        DType::Complex128 => get::<Complex<f64>>(tensor, index).map(complex),
        DType::Bool => get::<bool>(tensor, index).map(Value::from),
        _ => tensor.strings().ok()?.nth(index).map(|bytes| String::from_utf8_lossy(bytes).into()),
    }
}

/// The elements in row-major order, or `None` if there are too many.
pub fn to_json(tensor: &Tensor) -> Option<Vec<Value>> {
    if let (Ok(strings), ..=MAX_JSON) = (tensor.strings(), tensor.len()) {
        return Some(strings.map(|bytes| String::from_utf8_lossy(bytes).into()).collect());
    }
    (tensor.len() <= MAX_JSON).then(|| (0..tensor.len()).map(|it| element(tensor, it)).collect())?
}

fn show(value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::Array(parts), _) => {
            format!("({})", parts.iter().map(show).collect::<Vec<_>>().join(", "))
        }
        (_, Some(x)) if value.is_f64() && (x == 0.0 || (1e-3..1e7).contains(&x.abs())) => {
            format!("{x:.4}")
        }
        (_, Some(x)) if value.is_f64() => format!("{x:.2e}"),
        // Escaped, so that a string cannot drive the terminal.
        (Value::String(text), _) => format!("{:.60}", text.escape_debug().to_string()),
        _ => value.to_string(),
    }
}

/// Formats the first rows and columns. A row runs along the last dimension.
pub fn to_text(tensor: &Tensor) -> String {
    let columns = tensor.shape().last().copied().unwrap_or(1);
    let rows = tensor.len().checked_div(columns).unwrap_or(0);
    let cell = |row, column| {
        element(tensor, row * columns + column).as_ref().map(show).unwrap_or_default()
    };
    let row = |row| (0..columns.min(MAX_SHOWN)).map(|column| cell(row, column)).collect::<Vec<_>>();
    let cells: Vec<_> = (0..rows.min(MAX_SHOWN)).map(row).collect();
    let width = cells.iter().flatten().map(|cell| cell.chars().count()).max().unwrap_or(0);
    let mut text = String::new();
    for row in cells {
        text.extend(row.iter().map(|cell| format!("  {cell:>width$}")));
        text += if columns > MAX_SHOWN { "  ...\n" } else { "\n" };
    }
    text + if rows > MAX_SHOWN { "  ...\n" } else { "" }
}
