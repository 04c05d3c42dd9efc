//! The ops that a worker runs itself: control flow, state and communication.

use super::names::{
    ARG, CALL, PLACEHOLDER, PLACEHOLDER_WITH_DEFAULT, RECV, RETVAL, SEND, SWITCH_N, TARGET, TO_GPU,
    TO_HOST,
};
use super::signature::*;

const REF: Arg = Ref(&T);
const INT: Arg = Fixed(I32);
const LONG: Arg = Fixed(I64);
const FLAG: Arg = Fixed(Bool);
/// A TensorArray's flow scalar. Its value is meaningless, and it only orders the array's uses.
const FLOW: Arg = Fixed(F32);
const TIN: Arg = Types("Tin");
const TOUT: Arg = Types("Tout");
const GIVEN: Arg = Types("Tcomponents");
const TAKEN: Arg = Types("component_types");
const ELEMENT: Arg = Typed("element_dtype");
const SHAPE: Arg = Typed("shape_type");
const TOKENS: Arg = Optional("Nordering_token", &Resource);
const GRADIENT: &[Arg] = &[Named("grad_handle", &Resource), Named("flow_out", &FLOW)];

pub static OPS: &[Op] = &[
    op(PLACEHOLDER, &[], &[DTYPE]),
    op(PLACEHOLDER_WITH_DEFAULT, &[DTYPE], &[DTYPE]),
    op(ARG, &[], &[Any]),
    op(CALL, &[TIN], &[TOUT]),
    op(RECV, &[], &[Any]),
    op(RETVAL, &[Any], &[]),
    op(SEND, &[Any], &[]),
    op(SWITCH_N, &[T, INT], &[List("num_outs")]),
    op(TARGET, &[STRING], &[INT]),
    op(TO_GPU, &[T], &[T]),
    op(TO_HOST, &[T], &[T]),
    // Planning replaces these.
    op("Case", &[INT, TIN], &[TOUT]),
    op("IdentityN", &[Types("T")], &[Types("T")]),
    op("If", &[Typed("Tcond"), TIN], &[TOUT]),
    op("PartitionedCall", &[TIN], &[TOUT]),
    op("RemoteCall", &[STRING, TIN], &[TOUT]),
    op("StatefulPartitionedCall", &[TIN], &[TOUT]),
    op("StatelessCase", &[INT, TIN], &[TOUT]),
    op("StatelessIf", &[Typed("Tcond"), TIN], &[TOUT]),
    op("StatelessWhile", &[Types("T")], &[Types("T")]),
    op("While", &[Types("T")], &[Types("T")]),
    // Control flow.
    op("ControlTrigger", &[], &[]),
    op("Enter", &[T], &[T]),
    op("Exit", &[T], &[T]),
    op("FakeParam", &[], &[DTYPE]),
    op("LoopCond", &[FLAG], &[FLAG]),
    op("Merge", &[List("N")], &[Named("output", &T), Named("value_index", &INT)]),
    op("NextIteration", &[T], &[T]),
    op("RefEnter", &[REF], &[REF]),
    op("RefExit", &[REF], &[REF]),
    op("RefIdentity", &[REF], &[REF]),
    op("RefMerge", &[ListOf("N", &REF)], &[Named("output", &REF), Named("value_index", &INT)]),
    op("RefNextIteration", &[REF], &[REF]),
    op("RefSwitch", &[REF, FLAG], &[Named("output_false", &REF), Named("output_true", &REF)]),
    op("Switch", &[T, FLAG], &[Named("output_false", &T), Named("output_true", &T)]),
    op("ToBool", &[T], &[FLAG]),
    // Variables.
    op("Assign", &[REF, T], &[REF]),
    op("AssignVariableOp", &[Resource, DTYPE], &[]),
    op("DestroyResourceOp", &[Resource], &[]),
    op("DestroyTemporaryVariable", &[REF], &[T]),
    op("DisableCopyOnRead", &[Resource], &[]),
    op("IsVariableInitialized", &[Ref(&DTYPE)], &[FLAG]),
    op("ReadVariableOp", &[Resource], &[DTYPE]),
    op("TemporaryVariable", &[], &[Ref(&DTYPE)]),
    op("VarHandleOp", &[], &[Resource]),
    op("VarIsInitializedOp", &[Resource], &[FLAG]),
    op("Variable", &[], &[Ref(&DTYPE)]),
    op("VariableV2", &[], &[Ref(&DTYPE)]),
    // Queues.
    op("FIFOQueueV2", &[], &[Resource]),
    op("QueueCloseV2", &[Resource], &[]),
    op("QueueDequeueManyV2", &[Resource, INT], &[TAKEN]),
    op("QueueDequeueUpToV2", &[Resource, INT], &[TAKEN]),
    op("QueueDequeueV2", &[Resource], &[TAKEN]),
    op("QueueEnqueueManyV2", &[Resource, GIVEN], &[]),
    op("QueueEnqueueV2", &[Resource, GIVEN], &[]),
    op("QueueIsClosedV2", &[Resource], &[FLAG]),
    op("QueueSizeV2", &[Resource], &[INT]),
    // Stacks, TensorArrays, TensorLists and Optionals.
    op("StackCloseV2", &[Resource], &[]),
    op("StackPopV2", &[Resource], &[Typed("elem_type")]),
    op("StackPushV2", &[Resource, T], &[T]),
    op("StackV2", &[INT], &[Resource]),
    op("TensorArrayCloseV3", &[Resource], &[]),
    op(
        "TensorArrayConcatV3",
        &[Resource, FLOW],
        &[Named("value", &DTYPE), Named("lengths", &LONG)],
    ),
    op("TensorArrayGatherV3", &[Resource, INT, FLOW], &[DTYPE]),
    op("TensorArrayGradV3", &[Resource, FLOW], GRADIENT),
    op("TensorArrayReadV3", &[Resource, INT, FLOW], &[DTYPE]),
    op("TensorArrayScatterV3", &[Resource, INT, T, FLOW], &[FLOW]),
    op("TensorArraySizeV3", &[Resource, FLOW], &[INT]),
    op("TensorArraySplitV3", &[Resource, T, LONG, FLOW], &[FLOW]),
    op("TensorArrayV3", &[INT], &[Named("handle", &Resource), Named("flow", &FLOW)]),
    op("TensorArrayWriteV3", &[Resource, INT, T, FLOW], &[FLOW]),
    op("EmptyTensorList", &[SHAPE, INT], &[Variant]),
    op(
        "TensorListConcatV2",
        &[Variant, SHAPE, LONG],
        &[Named("tensor", &ELEMENT), Named("lengths", &LONG)],
    ),
    op("TensorListElementShape", &[Variant], &[SHAPE]),
    op("TensorListFromTensor", &[ELEMENT, SHAPE], &[Variant]),
    op("TensorListGather", &[Variant, INT, INT], &[ELEMENT]),
    op("TensorListGetItem", &[Variant, INT, TypedOr("Tshape", I32)], &[ELEMENT]),
    op("TensorListLength", &[Variant], &[INT]),
    op(
        "TensorListPopBack",
        &[Variant, INT],
        &[Named("output_handle", &Variant), Named("tensor", &ELEMENT)],
    ),
    op("TensorListPushBack", &[Variant, ELEMENT], &[Variant]),
    op("TensorListReserve", &[SHAPE, INT], &[Variant]),
    op("TensorListResize", &[Variant, INT], &[Variant]),
    op("TensorListScatterIntoExistingList", &[Variant, ELEMENT, INT], &[Variant]),
    op("TensorListScatterV2", &[ELEMENT, INT, SHAPE, INT], &[Variant]),
    op("TensorListSetItem", &[Variant, INT, ELEMENT], &[Variant]),
    op("TensorListSplit", &[ELEMENT, SHAPE, LONG], &[Variant]),
    op("TensorListStack", &[Variant, INT], &[ELEMENT]),
    op("OptionalFromValue", &[Types("Toutput_types")], &[Variant]),
    op("OptionalGetValue", &[Variant], &[Types("output_types")]),
    op("OptionalHasValue", &[Variant], &[FLAG]),
    op("OptionalNone", &[], &[Variant]),
    // Debug ops.
    op("DebugIdentity", &[T], &[T]),
    op("DebugNanCount", &[T], &[LONG]),
    op("DebugNumericSummary", &[T], &[Fixed(DType::F64)]),
    // Collectives.
    op("CollectiveBcastRecv", &[], &[T]),
    op("CollectiveBcastRecvV2", &[INT, INT, INT, TypedOr("Tshape", I32)], &[T]),
    op("CollectiveBcastSend", &[T], &[T]),
    op("CollectiveBcastSendV2", &[T, INT, INT, INT], &[T]),
    op("CollectiveGather", &[T], &[T]),
    op("CollectiveGatherV2", &[T, INT, INT, INT, TOKENS], &[T]),
    op("CollectiveReduce", &[T], &[T]),
    op("CollectiveReduceV2", &[T, INT, INT, INT, TOKENS], &[T]),
];
