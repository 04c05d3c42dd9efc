//! Lists the inputs and outputs of a graph or a SavedModel.

use std::collections::BTreeMap;

use serde_json::json;
use tensorlane_base::Result;
use tensorlane_formats::proto::dtype_name;
use tensorlane_formats::saved_model::{Port, Signature};
use tensorlane_graph::{Graph, GraphInput, GraphOutput, PartialShape};
use tensorlane_tensor::DType;

use crate::output::{self, plain, table};

pub fn print(graph: &Graph, json: bool) -> Result<()> {
    let inputs = graph.inputs();
    let outputs = graph.outputs();
    if json {
        let input = |it: &GraphInput| {
            let dtype = it.dtype.map(DType::name);
            let device = it.device.to_string();
            let shape = it.shape.dims();
            json!({"name": it.name, "dtype": dtype, "shape": shape, "device": device, "optional": it.optional})
        };
        let output = |it: &GraphOutput| {
            let dtype = it.dtype.map(DType::name);
            let device = it.device.to_string();
            json!({"name": it.name, "op": it.op, "dtype": dtype, "device": device})
        };
        let inputs: Vec<_> = inputs.iter().map(input).collect();
        let outputs: Vec<_> = outputs.iter().map(output).collect();
        return output::print(format_args!("{:#}", json!({"inputs": inputs, "outputs": outputs})));
    }
    let dtype = |dtype: Option<DType>| dtype.map_or("-", DType::name).to_owned();
    let input = |it: GraphInput| {
        let shape = format!("{}{}", it.shape, if it.optional { " (optional)" } else { "" });
        [it.name, dtype(it.dtype), shape, it.device.to_string()]
    };
    let output = |it: GraphOutput| [it.name, dtype(it.dtype), it.op, it.device.to_string()];
    output::print(table(
        ["input (--feed)", "dtype", "shape", "device"],
        inputs.into_iter().map(input),
    ))?;
    output::print("")?;
    output::print(table(
        ["output (--fetch)", "dtype", "op", "device"],
        outputs.into_iter().map(output),
    ))
}

pub fn print_signatures(signatures: &BTreeMap<String, Signature>, json: bool) -> Result<()> {
    let shape = |port: &Port| port.shape.as_ref().map(PartialShape::from).unwrap_or_default();
    if json {
        let port = |(key, it): (&String, &Port)| {
            let dtype = dtype_name(it.dtype);
            let shape = shape(it);
            json!({"name": key, "tensor": it.tensor, "dtype": dtype, "shape": shape.dims()})
        };
        let signature = |(name, it): (&String, &Signature)| {
            let input = |(key, input)| {
                let mut row = port((key, input));
                row["optional"] = it.defaults.contains_key(key).into();
                row
            };
            let inputs: Vec<_> = it.inputs.iter().map(input).collect();
            let outputs: Vec<_> = it.outputs.iter().map(port).collect();
            json!({"name": name, "inputs": inputs, "outputs": outputs})
        };
        let signatures: Vec<_> = signatures.iter().map(signature).collect();
        return output::print(format_args!("{:#}", json!({"signatures": signatures})));
    }
    let row = |key: &String, it: &Port, optional| {
        let shape = format!("{}{}", shape(it), if optional { " (optional)" } else { "" });
        [key.clone(), dtype_name(it.dtype), shape, it.tensor.clone()]
    };
    let section = |(name, it): (&String, &Signature)| {
        let inputs =
            it.inputs.iter().map(|(key, port)| row(key, port, it.defaults.contains_key(key)));
        let outputs = it.outputs.iter().map(|(key, port)| row(key, port, false));
        format!(
            "--signature {}\n\n{}\n\n{}",
            plain(name),
            table(["input (--feed)", "dtype", "shape", "tensor"], inputs),
            table(["output (--fetch)", "dtype", "shape", "tensor"], outputs)
        )
    };
    output::print(signatures.iter().map(section).collect::<Vec<_>>().join("\n\n"))
}
