"""A `ClientApp` with its mods and its lifespan, called as a node calls it."""

import logging

import numpy as np
import pytest

from fedcontract.flower import common
from fedcontract.flower.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from fedcontract.flower.client import NumPyClient
from fedcontract.flower.client.node import RunConfigChanged, answer
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.clientapp.mod import arrays_size_mod, message_size_mod
from fedcontract.flower.common import recorddict_compat
from fedcontract.flower.wire import classic
from fedcontract.flower.wire.messages import decode_reply, encode_message


def echo(message, context):
    return Message(message.content, reply_to=message)


def app_of(function, mods=None):
    app = ClientApp(mods=mods)
    assert app.train()(function) is function
    return app


def ask(app, message_type="train", context=None, **records):
    instruction = Message(RecordDict(records), 3, message_type)
    envelope = answer(app, "message", encode_message(instruction), context or Context())
    return decode_reply(envelope, instruction)


def call(app, method, instructions, context=None):
    takes, gives = classic.METHODS[method]
    envelope = answer(app, method, classic.encode(instructions, takes), context or Context(), 2)
    return classic.decode(envelope, gives)


def fit_ins(*arrays, **config):
    return common.FitIns(common.ndarrays_to_parameters(arrays), config)


def marking(name, trail):
    def mod(message, context, call_next):
        trail.append(f">{name}")
        reply = call_next(message, context)
        trail.append(f"<{name}")
        return reply

    return mod


class Doubling(NumPyClient):
    def fit(self, parameters, config):
        return [2 * x for x in parameters], np.int64(4), config

    def evaluate(self, parameters, config):
        return np.float32(0.5), 4, {}


def test_lifespan_surrounds_the_apps_mods_and_those_surround_the_functions_own():
    trail = []
    app = ClientApp(mods=[marking("a", trail), marking("b", trail)])
    app.query("count", mods=[marking("own", trail)])(echo)
    app.train()(lambda message, context: 1 / 0)

    @app.lifespan()
    def lifespan(context):
        trail.append("open")
        yield
        trail.append("close")

    ask(app, "query.count")
    with pytest.raises(ZeroDivisionError):
        ask(app, "train.default")
    assert " ".join(trail) == "open >a >b >own <own <b <a close open >a >b close"


@pytest.mark.parametrize("lifespan", [lambda _: None, lambda _: iter([]), lambda _: iter([1, 2])])
def test_lifespan_must_yield_once(lifespan):
    app = app_of(echo)
    app.lifespan()(lifespan)
    with pytest.raises(RuntimeError, match="must yield once"):
        ask(app)


def test_mistakes_in_an_app_are_named():
    app = app_of(echo)
    with pytest.raises(ValueError, match=r"named? 'other'\. The app has: train\.default"):
        ask(app, "train.other")
    with pytest.raises(ValueError, match="already registered"):
        app.train("default")(echo)
    with pytest.raises(ValueError, match="Expected an identifier"):
        app.query("two words")(echo)
    with pytest.raises(TypeError, match="with parentheses"):
        app.evaluate(echo)
    with pytest.raises(ValueError, match="not both"):
        ClientApp(lambda context: Doubling()).train()
    with pytest.raises(TypeError, match="list of functions"):
        ClientApp(mods=message_size_mod)


@pytest.mark.parametrize(
    ("function", "mods", "reason"),
    [
        (lambda message, context: None, [], "answer to 'train' was None"),
        (lambda message, context: None, [message_size_mod], "<lambda> returned None"),
        (lambda message, context: message.content, [], "was RecordDict"),
        (lambda message, context: message, [], "no reply"),
        (lambda message, context: Message(RecordDict(), 0, "train"), [], "no reply"),
        (echo, [lambda message, context, call_next: None], "was None"),
    ],
)
def test_answer_that_is_no_reply_is_an_error(function, mods, reason):
    with pytest.raises(TypeError, match=reason):
        ask(app_of(function, mods))


def test_change_to_the_run_config_reaches_no_later_call():
    def change(context):
        context.run_config["rates"].append(2)
        return Doubling()

    context = Context(run_config={"rates": [1]})
    call(ClientApp(change), "fit", fit_ins(), context)
    with pytest.raises(RunConfigChanged, match=r"Use context\.state"):
        ask(
            app_of(lambda message, context: change(context) and echo(message, context)),
            context=context,
        )
    assert context.run_config == {"rates": [1]}


def test_size_mods_log_both_directions_and_pass_an_error_on(caplog):
    def refuse(message, context):
        return Message(Error(77), reply_to=message)

    app, model = app_of(refuse, [message_size_mod, arrays_size_mod]), [np.ones((2, 3), np.int8)]
    with caplog.at_level(logging.INFO):
        assert ask(app, model=ArrayRecord(model), config=ConfigRecord(a="")).error == Error(77)
    assert caplog.messages == [
        "Incoming message size: 136 bytes",
        "Incoming ArrayRecord 'model': 6 elements, 135 bytes",
        "Outgoing message: no ArrayRecord",
        "Outgoing message size: 0 bytes",
    ]


def test_mod_around_a_classic_client_sees_flowers_names_and_may_change_both_messages():
    seen = []

    def watch(message, context, call_next):
        assert message.metadata.group_id == "2"
        reply = call_next(message, context)
        seen.append([message.metadata.message_type, *message.content, *sorted(reply.content)])
        return reply

    def shift(message, context, call_next):
        if message.metadata.message_type != "train":
            return call_next(message, context)
        message.content.array_records["fitins.parameters"]["0"] += 1
        reply = call_next(message, context)
        result = recorddict_compat.recorddict_to_fitres(reply.content, keep_input=True)
        result.num_examples += 1
        reply.content = recorddict_compat.fitres_to_recorddict(result, keep_input=True)
        return reply

    app = ClientApp(lambda cid: Doubling(), [watch, shift, message_size_mod])
    result = call(app, "fit", fit_ins(np.ones(1), nested=[[1], "a"]))
    assert common.parameters_to_ndarrays(result.parameters) == [4]
    assert (result.num_examples, result.metrics) == (5, {"nested": [[1], "a"]})
    assert call(app, "evaluate", common.EvaluateIns(result.parameters, {})).loss == 0.5
    missing = call(app, "get_parameters", common.GetParametersIns({}))
    assert missing.status.code == common.Code.GET_PARAMETERS_NOT_IMPLEMENTED
    assert missing.parameters == common.Parameters([], "")
    assert [" ".join(names) for names in seen] == [
        "train fitins.parameters fitins.config "
        "fitres.metrics fitres.num_examples fitres.parameters fitres.status",
        "evaluate evaluateins.parameters evaluateins.config "
        "evaluateres.loss evaluateres.metrics evaluateres.num_examples evaluateres.status",
        "get_parameters getparametersins.config "
        "getparametersres.parameters getparametersres.status",
    ]


def test_classic_client_has_a_lifespan_and_fails_if_a_mod_declines():
    app, context = ClientApp(lambda context: Doubling()), Context()

    @app.lifespan()
    def lifespan(context):
        yield
        context.state["closed"] = True

    assert call(app, "fit", fit_ins(), context).num_examples == 4 and context.state["closed"]
    declining = [lambda message, *_: Message(Error(77, "on battery"), reply_to=message)]
    with pytest.raises(RuntimeError, match="error 77: on battery"):
        call(ClientApp(app.client_fn, declining), "fit", fit_ins())


def test_the_two_apis_meet_only_through_flowers_classic_names():
    old, new = ClientApp(lambda context: Doubling()), app_of(lambda m, _: m.content["arrays"])
    reply = ask(old, **recorddict_compat.fitins_to_recorddict(fit_ins(np.ones(1)), True))
    assert reply.content["fitres.parameters"].to_numpy_ndarrays() == [2]
    with pytest.raises(ValueError, match="client_fn goes with a ServerApp that has a server_fn"):
        ask(old, arrays=ArrayRecord())
    with pytest.raises(ValueError, match="cannot answer 'query'"):
        ask(old, "query")
    for method, instructions in [
        ("fit", fit_ins()),
        ("get_parameters", common.GetParametersIns({})),
    ]:
        with pytest.raises(ValueError, match=f"classic API and called {method}"):
            call(new, method, instructions)
