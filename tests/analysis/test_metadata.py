from ckpt_widgets.analysis.metadata import metadata_frame


def test_hyper_parameters_come_before_a_trainers_bookkeeping():
    meta = {"epoch": 3, "loops": {"fit_loop": {"ready": 2}}, "hyper_parameters": {"lr": 0.1}}
    assert metadata_frame(meta)["name"].tolist() == ["epoch", "hyper_parameters.lr", "loops.fit_loop.ready"]
