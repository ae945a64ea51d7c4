"""The IR and the plan can be walked."""

import numpy as np

import fedcontract as fc


@fc.federated_computation(np.float32)
def square(x):
    return x * x


@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def moments(x):
    squares = fc.federated_map(square, x)
    return fc.federated_max(squares), fc.federated_sum(fc.federated_map(square, squares))


def test_walk_gives_each_node_once_and_inner_programs_first():
    walked = list(fc.framework.parse(moments).walk())
    named = [(program.name, node.op.name) for program, node in walked if hasattr(node.op, "name")]
    assert named == [
        ("square", "multiply"),
        ("moments", "federated_map"),
        ("moments", "federated_max"),
        ("moments", "federated_map"),
        ("moments", "federated_sum"),
    ]
    program, product = walked[1]
    assert [str(program.nodes[index].type) for index in product.inputs] == ["float32", "float32"]
    assert "return x * x" in str(product.source)


def test_a_leaf_has_no_nodes():
    leaf = fc.python_computation(lambda x: x, np.int32, result=np.int32, name="walked leaf")
    assert list(fc.framework.parse(leaf).walk()) == []


def test_plan_shows_what_runs_at_the_clients_and_what_leaves_them():
    plan = fc.framework.compile(moments).plan
    [stage] = plan.phases
    assert isinstance(plan, fc.framework.Plan) and isinstance(stage, fc.framework.ClientStage)
    assert [step.op.name for step in stage.local] == ["multiply", "multiply"]
    assert [(each.kind, each.inputs) for each in stage.aggregates] == [
        ("max", stage.local[0].outputs),
        ("sum", stage.local[1].outputs),
    ]
    assert plan.features == {"max", "sum"}
