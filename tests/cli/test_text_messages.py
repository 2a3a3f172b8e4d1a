"""Messages about text columns: texts with no known term, and excluded columns."""

import polars as pl

import margrave


def test_predict_and_evaluate_report_texts_without_a_known_term(cli):
    reviews = pl.DataFrame({"review": ["very good box", "very bad box"] * 10, "target": ["good", "bad"] * 10})
    margrave.train(reviews, "target", text="review").save("model.margrave")
    new_reviews = {"review": ["sehr gut", "kaputt", "good Paket"], "target": ["good", "bad", "good"]}
    pl.DataFrame(new_reviews).write_csv("new.csv")
    for command in "predict", "evaluate":
        result = cli(command, "model.margrave", "new.csv")
        output = " ".join((result.out + result.err).split())
        assert "2 cells with only words unseen in training, encoded as empty text: review (2)" in output
        assert "category" not in output


def test_train_names_the_text_option_for_excluded_titles_but_not_for_codes(cli):
    columns = {
        "model_name": [f"Brand{'x' * index} Red Coat" for index in range(40)],
        "code": [f"AB-{index}" for index in range(40)],
        "price": [index / 7 for index in range(40)],
        "target": ["clothes", "tech"] * 20,
    }
    pl.DataFrame(columns).write_csv("products.csv")
    result = cli("train", "products.csv", "-o", "model.margrave")
    output = " ".join((result.out + result.err).split())
    assert "'model_name' as a text feature, pass it to --text" in output
    assert output.count("--text") == 1
