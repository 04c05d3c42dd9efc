//! Compiles `proto/` with protox, so that building needs no `protoc`.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_files([
        "checkpoint.proto",
        "event.proto",
        "saved_model.proto",
    ])?;
    let schema = Path::new(&env::var("OUT_DIR")?).join("schema.bin");
    fs::write(schema, compiler.encode_file_descriptor_set())?;

    prost_build::Config::new()
        .btree_map(["."])
        .prost_types_path("::prost_reflect::prost_types")
        // Weights stay slices of the file they came from.
        .bytes([".tensorflow.TensorProto"])
        // Unboxed, these would make every attribute of every node some 300 bytes long.
        .boxed(".tensorflow.AttrValue.value.tensor")
        .boxed(".tensorflow.AttrValue.value.list")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
