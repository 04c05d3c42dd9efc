//! Matrix products, layers, their gradients, and random numbers.

use crate::arithmetic::{binary, matmul, qr, softmax, unary};
use crate::kernel::Build;
use crate::layers::{activation, conv, einsum, norm, pool};
use crate::random;

pub fn find(op: &str) -> Option<Build> {
    Some(match op {
        "AvgPool" => pool::average,
        "AvgPoolGrad" => pool::average_gradient,
        "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3" => matmul::batch_matmul,
        "BiasAdd" => binary::bias_add,
        "BiasAddGrad" => norm::bias_add_gradient,
        "Conv2D" | "DepthwiseConv2dNative" => conv::conv,
        "Conv2DBackpropFilter" | "DepthwiseConv2dNativeBackpropFilter" => conv::filter_gradient,
        "Conv2DBackpropInput" | "DepthwiseConv2dNativeBackpropInput" => conv::input_gradient,
        "Einsum" => einsum::einsum,
        "Elu" => activation::elu,
        "EluGrad" => activation::elu_grad,
        "FusedBatchNorm" | "FusedBatchNormV2" | "FusedBatchNormV3" => norm::batch_norm,
        "FusedBatchNormGrad" | "FusedBatchNormGradV2" | "FusedBatchNormGradV3" => {
            norm::batch_norm_gradient
        }
        "L2Loss" => norm::l2_loss,
        "LeakyRelu" => activation::leaky_relu,
        "LeakyReluGrad" => activation::leaky_relu_grad,
        "LogSoftmax" | "Softmax" => softmax::softmax,
        "MatMul" => matmul::matmul,
        "MaxPool" | "MaxPoolV2" => pool::max,
        "MaxPoolGrad" | "MaxPoolGradV2" => pool::max_gradient,
        "Multinomial" | "StatelessMultinomial" => random::multinomial,
        "Qr" => qr::qr,
        "RandomShuffle" => random::shuffle,
        "RandomStandardNormal" | "StatelessRandomNormal" | "StatelessRandomNormalV2" => {
            random::normal
        }
        "RandomUniform" | "StatelessRandomUniform" | "StatelessRandomUniformV2" => random::uniform,
        "RandomUniformInt" | "StatelessRandomUniformInt" | "StatelessRandomUniformIntV2" => {
            random::uniform_int
        }
        "Relu" => unary::relu,
        "Relu6" => activation::relu6,
        "Relu6Grad" => activation::relu6_grad,
        "ReluGrad" => activation::relu_grad,
        "Selu" => activation::selu,
        "SeluGrad" => activation::selu_grad,
        "SoftmaxCrossEntropyWithLogits" => softmax::cross_entropy,
        "Softplus" => activation::softplus,
        "SoftplusGrad" => activation::softplus_grad,
        "Softsign" => activation::softsign,
        "SoftsignGrad" => activation::softsign_grad,
        "SparseSoftmaxCrossEntropyWithLogits" => softmax::sparse_cross_entropy,
        "StatelessRandomGetAlg" => random::algorithm,
        "StatelessRandomGetKeyCounter" | "StatelessRandomGetKeyCounterAlg" => {
            random::key_and_counter
        }
        "StatelessRandomUniformFullInt" | "StatelessRandomUniformFullIntV2" => random::full_int,
        "StatelessTruncatedNormal" | "StatelessTruncatedNormalV2" | "TruncatedNormal" => {
            random::truncated_normal
        }
        _ => return None,
    })
}
