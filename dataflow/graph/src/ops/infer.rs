//! The attributes that follow from the types of an op's inputs.

use tensorlane_base::{Result, ensure};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{AttrValue, NodeDef};

use super::signature::Arg::{self, *};
use crate::TypeCode;
use crate::attrs::type_list;

fn is_list(arg: &Arg) -> bool {
    matches!(arg, List(_) | ListOf(..) | Optional(..) | Types(_))
}

/// Adds the type and length attributes that `def` lacks, from its inputs' `codes`. If an op takes
/// several lists, they all have the same length.
pub fn infer_attrs(def: &mut NodeDef, mut codes: &[TypeCode]) -> Result<()> {
    let Some(signature) = super::registry::find(&def.op) else { return Ok(()) };
    let lists = signature.inputs.iter().filter(|arg| is_list(arg)).count();
    let fixed = signature.inputs.len() - lists;
    let got = codes.len();
    let (fits, more) = if lists == 0 { (got == fixed, "") } else { (got >= fixed, " or more") };
    ensure!(fits, InvalidArgument, "it takes {fixed}{more} inputs, but was given {got}");
    for arg in signature.inputs {
        let count = if is_list(arg) { (got - fixed) / lists } else { 1 };
        infer(*arg, codes.split_off(..count).unwrap_or_default(), def);
    }
    Ok(())
}

fn infer(arg: Arg, codes: &[TypeCode], def: &mut NodeDef) {
    let mut set = |name: &str, value| {
        def.attr.entry(name.into()).or_insert(AttrValue { value: Some(value) });
    };
    match (arg, codes.first()) {
        (Typed(name) | TypedOr(name, _), Some(code)) => set(name, Value::Type(code.0)),
        (Types(name), _) => set(name, type_list(codes.iter().map(|code| code.0))),
        (List(name), _) => infer(ListOf(name, &Typed("T")), codes, def),
        (ListOf(name, each) | Optional(name, each), _) => {
            set(name, Value::I(codes.len() as i64));
            infer(*each, codes, def);
        }
        (Ref(inner) | Named(_, inner), _) => infer(*inner, codes, def),
        _ => {}
    }
}
